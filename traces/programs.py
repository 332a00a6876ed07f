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


def diffusion_sample() -> None:
    """A U-Net with attention, which denoises batches of pictures of several shapes."""
    from torch.nn.functional import avg_pool2d, interpolate, scaled_dot_product_attention, silu

    widths = (128, 256, 512, 1024)
    with torch.device(GPU):
        pairs = list(zip((4, *widths), widths, strict=False))
        down = [torch.nn.Conv2d(a, b, 3, padding=1).half() for a, b in pairs]
        up = [torch.nn.Conv2d(2 * b, a, 3, padding=1).half() for a, b in reversed(pairs)]

    def noise_in(x: Any) -> Any:
        skips = []
        for layer in down:
            skips.append(x := silu(layer(x)))
            x = avg_pool2d(x, 2)
        cells = x.flatten(2).mT.unflatten(2, (16, -1)).transpose(1, 2).contiguous()
        x = scaled_dot_product_attention(cells, cells, cells).mT.reshape(x.shape)
        for layer in up:
            x = silu(layer(torch.cat([interpolate(x, scale_factor=2), skips.pop()], 1)))
        return x

    gallery = []
    for _ in range(30):
        shape = random.randint(1, 12), 4, 64 * random.randint(2, 8), 64 * random.randint(2, 8)
        x = torch.randn(shape, device=GPU, dtype=torch.half)
        with torch.no_grad():
            for _ in range(10):
                x = x - noise_in(x) / 10
        gallery.append(x.float())


def recommender_train() -> None:
    """Embedding tables of many sizes, with bags of any length, under a small dense model."""
    with torch.device(GPU):
        rows = [int(10 ** random.uniform(3, 6.3)) for _ in range(26)]
        tables = torch.nn.ModuleList(torch.nn.EmbeddingBag(count, 64) for count in rows)
        top = torch.nn.Sequential(torch.nn.Linear(26 * 26, 1024), torch.nn.Linear(1024, 1))

    def loss() -> Any:
        batch = random.randint(2048, 32768)
        bags = [torch.randint(count, (batch, random.randint(1, 40)), device=GPU) for count in rows]
        vectors = torch.stack([table(bag) for table, bag in zip(tables, bags, strict=True)], 1)
        return top((vectors @ vectors.mT).flatten(1)).square().mean()

    train(torch.nn.ModuleList([tables, top]), 25, loss)


def actor_learner() -> None:
    """Two streams play episodes of any length into a replay buffer, and a third learns from it."""
    with torch.device(GPU):
        layers = [torch.nn.Conv2d(a, b, 4, 2) for a, b in ((4, 32), (32, 64), (64, 64))]
        policy = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(4096, 18))
    actors, learner = [torch.cuda.Stream() for _ in range(2)], torch.cuda.current_stream()
    episodes: list[Any] = []

    def loss() -> Any:
        for actor in actors:
            actor.wait_stream(learner)
            with torch.cuda.stream(actor), torch.no_grad():
                frames = torch.rand(random.randint(50, 3000), 4, 84, 84, device=GPU)
                episodes.append((frames * policy(frames).softmax(1).amax()).half())
            learner.wait_stream(actor)
        while len(episodes) > 40:
            episodes.pop(random.randrange(20))
        sample = random.sample(episodes, 2)
        for episode in sample:
            episode.record_stream(learner)
        return policy(torch.cat(sample).float()).square().mean()

    train(policy, 100, loss)


def cupy_imaging() -> None:
    """Three streams filter and transform microscope tiles of any size."""
    import cupy
    from cupyx.scipy import ndimage

    streams, thumbnails = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)], []
    for index in range(90):
        with streams[index % 3]:
            shape = 256 * random.randint(4, 32), 256 * random.randint(4, 32)
            tile = ndimage.gaussian_filter(
                cupy.sin(cupy.arange(shape[0] * shape[1], dtype="f")).reshape(shape), 2
            )
            edges = cupy.hypot(ndimage.sobel(tile, 0), ndimage.sobel(tile, 1))
            cells = edges[edges > edges.mean()]
            thumbnails.append(
                (abs(cupy.fft.rfft2(tile))[::8, ::8].copy(), cupy.sort(cells)[::64].copy())
            )
            del tile, edges, cells, thumbnails[:-24]


PROGRAMS = {
    program.__name__.replace("_", "-"): program
    for program in (
        detector_train,
        graph_train,
        experts_train,
        cupy_solver,
        diffusion_sample,
        recommender_train,
        actor_learner,
        cupy_imaging,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=PROGRAMS)
    random.seed(1)
    torch.manual_seed(1)
    PROGRAMS[parser.parse_args().name]()
