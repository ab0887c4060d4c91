"""Everything that changes another package: the session, its ledger, the interceptor and the import hooks."""
