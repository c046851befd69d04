"""Other tools' figures, explained and reconciled with a budget."""
