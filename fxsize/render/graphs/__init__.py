"""An analysis as a graph, in the formats of other tools."""
