"""The admin API that creates, changes and deletes accounts, and the cleanup that follows a deletion."""
