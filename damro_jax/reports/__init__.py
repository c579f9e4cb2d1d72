"""What is shown of answers: tables, comparisons, plots and the paper's report."""
