"""Results as text, tables, graph formats and a page."""
