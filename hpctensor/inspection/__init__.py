"""Seeing what a program would do, and where a tensor lies, without communicating."""

from hpctensor.inspection.explanation import explain
from hpctensor.inspection.picture import visualize
from hpctensor.inspection.simulation import simulated_mesh
from hpctensor.inspection.stages import Explanation, Stage

__all__ = ["Explanation", "Stage", "explain", "simulated_mesh", "visualize"]
