"""Having a hosted model rate two sets of answers for accuracy and detailedness."""
