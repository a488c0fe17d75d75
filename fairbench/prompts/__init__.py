"""Prompts: schemes of attributes, suites, and reading what a prompt states."""
