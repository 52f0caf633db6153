"""`RunConfig`, and how names, overrides and experiment files resolve to one."""
