"""One module for each analysis: its result, computation, cost estimate, figure and report section."""
