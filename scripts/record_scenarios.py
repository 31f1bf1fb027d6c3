"""Record what TensorFlow and Keras compute for the table of scenarios. Run it in the development environment.

None of tfadam's arithmetic takes part. Run it again after adding or changing a row, and on a new TensorFlow.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/helpers"))

import scenarios
from oracles import oracle

arrays = {}
for name, scenario in scenarios.SCENARIOS.items():
    if isinstance(scenario, scenarios.Generated) and scenario.is_recorded:
        run = scenarios.problem(**scenario.arguments)
        arrays[f"{name}|inputs"] = scenarios.digest(run)
        arrays |= {f"{name}|{key}": array for key, array in oracle(run).arrays().items()}
np.savez_compressed(scenarios.OUTCOMES, **arrays)
