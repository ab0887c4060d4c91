"""What was changed or refused: the rules, the call sites, the records and the run's reports."""
