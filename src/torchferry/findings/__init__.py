"""What was changed or refused: the rules, the call sites, the records and the run's reports.
Read `log.py` first: `Log.record` is the one way to record a finding.
"""
