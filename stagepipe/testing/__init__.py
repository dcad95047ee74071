"""This package helps to test a stage of your own."""

from stagepipe.testing.check import Checked, StageCheckError, check_stage

__all__ = ["Checked", "StageCheckError", "check_stage"]
