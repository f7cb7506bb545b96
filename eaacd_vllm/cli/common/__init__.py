"""What several commands share: the client, the journal, statistics and pages."""
