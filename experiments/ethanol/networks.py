"""Two message-passing networks from positions `[B, N, 3]` to forces, and a perceptron.

The first two have the same outline. Every atom receives a message from every other: the sender's features
times a filter of the vector between them. Both commute with translations and with permutations of like
atoms. They differ in whether the filter and the updates respect rotations.
"""

import torch
from e3nn import nn as enn
from e3nn import o3
from torch import Tensor, nn

RADIAL = 16  # Gaussians of the distance
NEAREST, FARTHEST = 0.8, 4.4  # Å, their outermost centres
OUTPUT_SCALE = 0.1  # so that training starts near the loss of zero forces


class Pairs(nn.Module):
    """For each atom and each of the N - 1 others, the unit vector to it and Gaussians of its distance."""

    senders: Tensor
    centres: Tensor

    def __init__(self, atoms: int) -> None:
        super().__init__()
        others = [[j for j in range(atoms) if j != i] for i in range(atoms)]
        self.register_buffer("senders", torch.tensor(others))
        self.register_buffer("centres", torch.linspace(NEAREST, FARTHEST, RADIAL))

    def gather(self, values: Tensor) -> Tensor:
        return values.index_select(1, self.senders.flatten()).unflatten(1, self.senders.shape)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        vectors = self.gather(positions) - positions[:, :, None]
        distances = vectors.norm(dim=-1, keepdim=True)
        offsets = (distances - self.centres) * (RADIAL - 1) / (FARTHEST - NEAREST)
        # Without the clamp, far Gaussians are subnormal numbers, on which a CPU is many times slower.
        return vectors / distances, torch.exp(-offsets.square().clamp(max=30))


class Plain(nn.Module):
    """The filter is a perceptron of the distance and of the direction's Cartesian components."""

    species: Tensor

    def __init__(self, species: Tensor, width: int = 48, depth: int = 3) -> None:
        super().__init__()
        self.register_buffer("species", species)
        self.pairs = Pairs(len(species))
        self.embedding = nn.Embedding(int(species.max()) + 1, width)
        self.edge = nn.Sequential(nn.Linear(RADIAL + 3, width), nn.SiLU())
        self.filters = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.updates = nn.ModuleList(
            nn.Sequential(nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.readout = nn.Linear(width, 3)

    def forward(self, positions: Tensor) -> Tensor:
        edges = self.edge(torch.cat(self.pairs(positions), -1))
        features = self.embedding(self.species).expand(len(positions), -1, -1)
        for edge_filter, update in zip(self.filters, self.updates, strict=True):
            messages = (edge_filter(edges) * self.pairs.gather(features)).sum(2)
            features = features + update(torch.cat([features, messages], -1))
        return OUTPUT_SCALE * self.readout(features)


class Convolution(nn.Module):
    """A tensor product with the direction, weighted by the distance; then a linear map and a gate."""

    def __init__(self, irreps_in: o3.Irreps, width: int, radial: int) -> None:
        super().__init__()
        harmonics = o3.Irreps.spherical_harmonics(1)
        paths = [
            (i, j, (count, product))
            for i, (count, irrep) in enumerate(irreps_in)
            for j, (_, harmonic) in enumerate(harmonics)
            for product in irrep * harmonic
            if product in harmonics
        ]
        messages = o3.Irreps([out for *_, out in paths])
        instructions = [(i, j, k, "uvu", True) for k, (i, j, _) in enumerate(paths)]
        self.product = o3.TensorProduct(irreps_in, harmonics, messages, instructions, shared_weights=False)
        self.weights = nn.Linear(radial, self.product.weight_numel)
        silu, sigmoid = [nn.functional.silu], [torch.sigmoid]
        self.gate = enn.Gate(f"{width}x0e", silu, f"{width}x0e", sigmoid, f"{width}x1o")
        self.linear = o3.Linear(irreps_in + messages, self.gate.irreps_in)

    def forward(self, features: Tensor, senders: Tensor, harmonics: Tensor, edges: Tensor) -> Tensor:
        messages = self.product(senders, harmonics, self.weights(edges)).sum(2)
        return self.gate(self.linear(torch.cat([features, messages], -1)))


class Equivariant(nn.Module):
    """Features are scalars and vectors, and every layer is e3nn's or acts on distances alone."""

    species: Tensor

    def __init__(self, species: Tensor, width: int = 16, depth: int = 2, radial: int = 16) -> None:
        super().__init__()
        self.register_buffer("species", species)
        self.pairs = Pairs(len(species))
        self.embedding = nn.Embedding(int(species.max()) + 1, width)
        self.edge = nn.Sequential(nn.Linear(RADIAL, radial), nn.SiLU())
        scalars, hidden = o3.Irreps(f"{width}x0e"), o3.Irreps(f"{width}x0e + {width}x1o")
        self.layers = nn.ModuleList(
            Convolution(hidden if i else scalars, width, radial) for i in range(depth)
        )
        self.readout = o3.Linear(hidden, "1o")

    def forward(self, positions: Tensor) -> Tensor:
        directions, distances = self.pairs(positions)
        harmonics = o3.spherical_harmonics([0, 1], directions, normalize=False, normalization="component")
        edges = self.edge(distances)
        features = self.embedding(self.species).expand(len(positions), -1, -1)
        for layer in self.layers:
            features = layer(features, self.pairs.gather(features), harmonics, edges)
        return OUTPUT_SCALE * self.readout(features)


class Perceptron(nn.Module):
    """All coordinates about the centroid in, all forces out. It is not even told the distances."""

    def __init__(self, species: Tensor, width: int = 128) -> None:
        super().__init__()
        size = 3 * len(species)
        hidden = [module for n in (size, width, width) for module in (nn.Linear(n, width), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, size))

    def forward(self, positions: Tensor) -> Tensor:
        centred = positions - positions.mean(1, keepdim=True)
        return OUTPUT_SCALE * self.layers(centred.flatten(1)).view_as(positions)
