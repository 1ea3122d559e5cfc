"""A run's config: its schema, composing one from files and arguments, and upgrading a stored one.

Importing this package loads neither Hydra nor torch.
"""

from equidyn.config.identity import completed as completed
from equidyn.config.identity import differences as differences
from equidyn.config.identity import flatten as flatten
from equidyn.config.identity import is_incidental as is_incidental
from equidyn.config.schema import defaults as defaults
from equidyn.config.schema import upgrade as upgrade
from equidyn.config.schema import validate as validate
