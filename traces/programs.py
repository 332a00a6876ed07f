"""The programs behind the held-out traces. Weights and data are random.

ebbpool run --log graph-train.csv traces/programs.py graph-train
"""

import argparse
import random
from collections.abc import Callable
from typing import Any

import torch

GPU = "cuda"


def train(model: Any, steps: int, loss_of: Callable[[], Any]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    for _ in range(steps):
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()


def detector_train() -> None:
    """Mask R-CNN, on pictures of any shape with any number of objects."""
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    model = maskrcnn_resnet50_fpn(weights_backbone=None, min_size=(480, 640, 800)).to(GPU)

    def example() -> tuple[Any, dict[str, Any]]:
        height, width = random.randint(400, 900), random.randint(400, 1200)
        objects = random.randint(1, 40)
        corners = torch.rand(objects, 2, device=GPU) * 200
        sides = torch.rand(objects, 2, device=GPU) * 180 + 16
        return torch.rand(3, height, width, device=GPU), {
            "boxes": torch.cat([corners, corners + sides], 1),
            "labels": torch.randint(1, 91, (objects,), device=GPU),
            "masks": torch.randint(2, (objects, height, width), dtype=torch.uint8, device=GPU),
        }

    def loss() -> Any:
        pictures, targets = zip(*(example() for _ in range(6)), strict=True)
        return sum(model(pictures, targets).values())

    train(model, 16, loss)


def graph_train() -> None:
    """Graph attention on sampled neighbourhoods, which a second stream prepares one step ahead."""
    from torch_geometric.nn.models import GAT

    nodes, classes = 2_000_000, 47
    features = torch.randn(nodes, 128, device=GPU)
    degrees = (torch.rand(nodes, device=GPU).clamp_min(1e-4) ** -0.5 * 6).long()
    starts = degrees.cumsum(0) - degrees
    neighbours = (torch.rand(int(degrees.sum()), device=GPU) ** 3 * (nodes - 1)).long()
    model = GAT(128, 256, 3, classes, heads=4).to(GPU)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)

    def sample() -> tuple[Any, Any]:
        frontier, edges = torch.randint(nodes, (random.randint(256, 2048),), device=GPU), []
        for most in (15, 10, 5):
            to = frontier.repeat_interleave(degrees[frontier].clamp_max(most))
            picks = torch.randint_like(to, 1 << 30) % degrees[to]
            edges.append(torch.stack([neighbours[starts[to] + picks], to]))
            frontier = edges[-1][0].unique()
        used, renumbered = torch.cat(edges, 1).unique(return_inverse=True)
        return features[used], renumbered

    with torch.cuda.stream(side):
        ahead = [sample()]

    def loss() -> Any:
        main.wait_stream(side)
        x, edges = ahead.pop()
        x.record_stream(main)
        edges.record_stream(main)
        scores = model(x, edges)
        with torch.cuda.stream(side):
            ahead.append(sample())
        labels = torch.randint(classes, (len(x),), device=GPU)
        return torch.nn.functional.cross_entropy(scores, labels)

    train(model, 60, loss)


def experts_train() -> None:
    """A mixture of experts, where the data decides how many tokens each expert gets."""
    nn, width, experts = torch.nn, 1024, 16

    def expert() -> Any:
        return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    with torch.device(GPU):
        routers = nn.ModuleList(nn.Linear(width, experts) for _ in range(6))
        layers = nn.ModuleList(nn.ModuleList(expert() for _ in range(experts)) for _ in routers)

    def loss() -> Any:
        # What the tokens of a batch have in common makes some experts popular.
        x = torch.randn(32_768, width, device=GPU) + torch.randn(width, device=GPU) / 2
        for router, layer in zip(routers, layers, strict=True):
            weights, chosen = router(x).softmax(1).topk(2)
            mixed = x.clone()
            for number, network in enumerate(layer):
                token, rank = (chosen == number).nonzero(as_tuple=True)
                mixed.index_add_(0, token, network(x[token]) * weights[token, rank, None])
            x = nn.functional.layer_norm(mixed, [width])
        return x[:, 0].square().mean()

    train(nn.ModuleList([routers, layers]), 12, loss)


def cupy_solver() -> None:
    """Implicit heat flow on a mesh that is refined and coarsened, with a spectrum of each state."""
    import cupy
    from cupyx.scipy import ndimage, sparse
    from cupyx.scipy.sparse.linalg import cg

    state, spectra = cupy.random.random((600, 600)), []
    for _ in range(24):
        side = min(max(int(len(state) * random.uniform(0.75, 1.6)), 500), 4000)
        state = ndimage.zoom(state, side / len(state), order=1)
        line = sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(len(state),) * 2, format="csr")
        unit = sparse.identity(len(state), format="csr")
        matrix = sparse.kron(line, unit, "csr") + sparse.kron(unit, line + unit / 50, "csr")
        for _ in range(3):
            solution, _ = cg(matrix, state.ravel() / 50, maxiter=20)
            state = solution.reshape(state.shape)
        spectra.append(abs(cupy.fft.rfft2(state))[::4, ::4].copy())


PROGRAMS = {
    program.__name__.replace("_", "-"): program
    for program in (detector_train, graph_train, experts_train, cupy_solver)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=PROGRAMS)
    random.seed(1)
    torch.manual_seed(1)
    PROGRAMS[parser.parse_args().name]()
