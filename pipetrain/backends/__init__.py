"""Engines that run a plan. None of them knows translation."""
