"""Reading two views of data from users' files."""
