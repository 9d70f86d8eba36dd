"""Seeing what a program would do, and where a tensor lies, without communicating."""

from hpctensor.inspection.explanation import Explanation, Stage, explain
from hpctensor.inspection.picture import visualize
from hpctensor.inspection.simulation import simulated_mesh

__all__ = ["Explanation", "Stage", "explain", "simulated_mesh", "visualize"]
