"""What people do between nights: rollback, promote, prune and doctor."""
