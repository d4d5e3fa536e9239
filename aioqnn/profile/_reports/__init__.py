"""A profile as text, as a page and as files, and reading those files back."""
