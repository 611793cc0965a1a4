"""Finding the finalists: the baseline, the search, and the record of trials."""
