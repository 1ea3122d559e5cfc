"""Imported only while `torch.compile` traces, because loading its machinery takes about a second."""

import torch

from equidyn.ops import _autograd

evaluate = torch.compiler.allow_in_graph(_autograd.evaluate)
