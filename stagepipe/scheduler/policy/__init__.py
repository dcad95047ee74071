"""The policies decide which job goes first, onto which worker, and when to retry, give up or scale."""
