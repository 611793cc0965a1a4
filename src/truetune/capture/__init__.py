"""A live launch as a case, and as files from which a job makes it again."""
