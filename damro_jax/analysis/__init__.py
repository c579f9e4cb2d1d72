"""What is made of answers and attention: statistics, comparisons and reports."""
