"""Spans and metrics, and the budgets that keep them cheap."""
