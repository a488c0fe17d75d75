"""The plan of an audit, which `audit` runs, `--dry-run` prints, and `doctor` fetches for."""
