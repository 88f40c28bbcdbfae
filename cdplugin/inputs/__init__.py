"""The kinds of input, one a file. All that depends on whether a row holds a text or an image is here."""
