"""OpenTelemetry spans and metrics for loads and calls, and the rate limits that keep them cheap."""
