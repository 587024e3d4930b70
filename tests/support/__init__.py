"""What several test files share. It imports no torch, so a conftest can import it before it sets its variables."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
"""The repository."""
