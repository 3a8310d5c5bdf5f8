"""What a server tells its operators about requests: logs and traces."""
