"""The run folder: the record of one training run.

```
config.yaml          the resolved config
meta.json            format, status, versions, hardware, and the data's fingerprint
metrics.jsonl        one JSON object a line: step, epoch and metrics
nulls.jsonl          why values are null
checkpoints/
measurements/N.json  the settings and status of the N-th `equidyn measure`
```

`load_runs` reads any number of them into one table, and `pack_runs` puts them into one file.
"""

from equidyn.config import differences, flatten, is_incidental
from equidyn.runs._find import check_has_weights as check_has_weights
from equidyn.runs._find import check_repeatable as check_repeatable
from equidyn.runs._find import find_runs as find_runs
from equidyn.runs._folder import CHECKPOINTS as CHECKPOINTS
from equidyn.runs._folder import (
    FORMAT,
    META,
    Measurement,
    RunFolder,
    check_format,
    check_unused,
    fresh_folder,
    is_held,
    read_settings,
)
from equidyn.runs._folder import holding as holding
from equidyn.runs._folder import in_use as in_use
from equidyn.runs._folder import is_stub as is_stub
from equidyn.runs._folder import read_json as read_json
from equidyn.runs._folder import read_stored_yaml as read_stored_yaml
from equidyn.runs._folder import remove_stub as remove_stub
from equidyn.runs._load import load_runs
from equidyn.runs._load import read_runs as read_runs
from equidyn.runs._logged import LOGGED as LOGGED
from equidyn.runs._logged import LoggedRun as LoggedRun
from equidyn.runs._logged import Position as Position
from equidyn.runs._logged import plain_config as plain_config
from equidyn.runs._metrics import START as START
from equidyn.runs._metrics import Mark as Mark
from equidyn.runs._metrics import marks as marks
from equidyn.runs._metrics import metric_differences as metric_differences
from equidyn.runs._metrics import read_metrics
from equidyn.runs._nulls import NULLS as NULLS
from equidyn.runs._nulls import NullWriter as NullWriter
from equidyn.runs._pack import pack_runs
from equidyn.runs._sample import SAMPLE as SAMPLE
from equidyn.runs._sample import Sample as Sample

__all__ = [
    "FORMAT",
    "META",
    "Measurement",
    "RunFolder",
    "check_format",
    "check_unused",
    "differences",
    "flatten",
    "fresh_folder",
    "is_held",
    "is_incidental",
    "load_runs",
    "pack_runs",
    "read_metrics",
    "read_settings",
]
