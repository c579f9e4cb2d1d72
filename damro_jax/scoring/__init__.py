"""From answers to numbers: scores, their intervals and the judge's client."""
