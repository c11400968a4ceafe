"""Tables in text files, such as CSV: rows of data, with any text above and below."""
