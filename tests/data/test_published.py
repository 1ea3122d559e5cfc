"""The hub is not reached. These files are made as the study's generator makes its own."""

import math
import shutil
import zipfile

import pytest
import torch
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample

from equidyn import FieldType, InputError
from equidyn.data import smoke, smoke_family, smoke_plumes

VELOCITY = FieldType("c4", ["vector"])
NO_MIRROR = "file:///no/such/mirror"


@pytest.fixture(autouse=True)
def _never_the_hub(monkeypatch):
    monkeypatch.setattr(smoke, "_HUB", NO_MIRROR)


@pytest.fixture(scope="module")
def plume():
    """A rising blob that speeds up: as the study stores PhiFlow's grid, and at PhiFlow's cell centres."""
    from phi import flow

    def rising(x, y):
        return flow.vec(x=0.02 * (x - 32), y=1) * flow.math.exp(-((x - 32) ** 2 + (y - 8) ** 2) / 60)

    grid = flow.StaggeredGrid(rising, 0, x=64, y=64)
    stored = torch.tensor(grid.staggered_tensor().numpy("vector,y,x"))[:, :64, :64]
    centred = torch.tensor(grid.at_centers().values.numpy("vector,y,x"))
    speeds = torch.linspace(1, 2, 50).view(50, 1, 1, 1)
    return speeds * stored, speeds * centred


def turned_as_in_the_study(frames, turns):
    """One matrix turns the vectors, and the points that are sampled."""
    cos, sin = math.cos(turns * math.pi / 2), math.sin(turns * math.pi / 2)
    matrix = torch.tensor([[cos, -sin, 0], [sin, cos, 0]])
    grid = affine_grid(matrix.expand(len(frames), 2, 3), frames.shape, align_corners=False)
    return grid_sample(torch.einsum("ij,tjyx->tiyx", matrix[:, :2], frames), grid, align_corners=False)


@pytest.fixture(scope="module")
def levels(tmp_path_factory, plume):
    """A data_dir with level 2, whose direction j is 1 + j / 4 times as fast."""
    folder = tmp_path_factory.mktemp("published") / "equivariance_test" / "E_2"
    folder.mkdir(parents=True)
    for j in range(4):
        torch.save(turned_as_in_the_study((1 + j / 4) * plume[0], j), folder / f"raw_data_{j}.pt")
    return folder.parents[1]


def pack(folder, archive, prefix=""):
    archive.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        for path in folder.rglob("*.pt"):
            packed.write(path, prefix + str(path.relative_to(folder)))
            packed.writestr(f"__MACOSX/{path.parent.name}/._{path.name}", "a resource fork")


def level_2(data_dir, **settings):
    return smoke_plumes(data_dir, 2, **{"resolution": 16, "source": "published"} | settings)


def test_the_levels_are_centred_and_turned_as_our_fields_turn(levels, plume, assert_no_leak):
    splits = level_2(levels, resolution=64)
    expected = torch.cat([VELOCITY.transform((1 + j / 4) * plume[1][:1], j) for j in range(4)])
    torch.testing.assert_close(splits.train.tensors[0][:4], expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(
        level_2(levels).train.tensors[0][:4], avg_pool2d(expected, 4), rtol=0, atol=1e-5
    )
    assert_no_leak(level_2(levels))


def test_files_that_are_already_in_our_convention_stay_as_they_are(tmp_path, plume):
    (folder := tmp_path / "equivariance_test" / "E_2").mkdir(parents=True)
    for j in range(4):
        torch.save(VELOCITY.transform(plume[1], j), folder / f"data_{j}.pt")
    splits = level_2(tmp_path, resolution=64)
    assert torch.equal(splits.train.tensors[0][1:2], VELOCITY.transform(plume[1][:1], 1))
    assert splits.facts["equivariance_error"] == 0

    torch.save(torch.randn(50, 2, 64, 64), folder / "data_3.pt")
    with pytest.raises(InputError, match=r"data_3.pt in .* is no rotated plume"):
        level_2(tmp_path)
    torch.save(plume[1][:20].clone(), folder / "data_3.pt")
    with pytest.raises(InputError, match=r"data_3.pt has the shape \(20, 2, 64, 64\).*50 or more"):
        level_2(tmp_path)
    (folder / "data_3.pt").rename(folder / "raw_data_2.pt")
    with pytest.raises(InputError, match=r"has E_2/raw_data_2.pt twice"):
        level_2(tmp_path)
    (folder / "raw_data_2.pt").unlink()
    with pytest.raises(InputError, match=r"lacks E_2/raw_data_3.pt"):
        level_2(tmp_path)


def test_a_zip_with_an_extra_folder_is_downloaded_once_and_read_as_the_folder_is(tmp_path, levels, served):
    url, folder = served
    pack(levels, folder / "equivariance_test.zip", prefix="Downloads/")
    expected = level_2(levels).fingerprint()
    assert level_2(tmp_path / "a" / "b" / "c", mirror=url).fingerprint() == expected
    assert level_2(tmp_path / "a" / "b" / "c").fingerprint() == expected
    assert level_2(folder).fingerprint() == expected

    content = (folder / "equivariance_test.zip").read_bytes()
    (folder / "equivariance_test.zip").write_bytes(content[:-500])
    with pytest.raises(InputError, match=r"equivariance_test.zip is truncated or damaged"):
        level_2(folder)


@pytest.mark.parametrize(
    ("mirror", "cause"), [("gone", "404"), ("cut", "only 100 of"), ("page", "no whole zip")]
)
def test_a_failed_download_is_explained_and_leaves_no_archive(tmp_path, served, mirror, cause):
    url, folder = served
    for name in ("cut", "page"):
        (folder / name).mkdir()
        (folder / name / "equivariance_test.zip").write_text("<p>Please sign in</p>" * 20)
    with pytest.raises(InputError, match=rf"(?s){cause}.*data.source=simulated"):
        level_2(tmp_path / "data", mirror=f"{url}/{mirror}")
    assert not list((tmp_path / "data").rglob("*.zip*"))


@pytest.mark.parametrize("symmetry", ["rotation", "translation", "scale"])
def test_a_familys_files_are_matched_to_its_simulations_by_name(
    tmp_path, plume, served, symmetry, assert_no_leak
):
    url, folder = served
    (files := tmp_path / "files" / symmetry.title()).mkdir(parents=True)
    for name in smoke._SIMULATIONS[symmetry]:
        speed = 1 + name[0] + name[-1] / 32
        torch.save(speed * plume[0][:8], files / f"raw_data_{'_'.join(map(str, name))}.pt")
    pack(files.parent, folder / "Smoke" / f"{symmetry.title()}.zip")
    shutil.rmtree(files)
    splits = smoke_family(
        tmp_path / "data", symmetry, 16, length=8, rollout=1, source="published", mirror=url
    )
    first_held_out = {"rotation": 6, "translation": 9 + 25 / 32, "scale": 6 + 5 / 32}[symmetry]
    expected = first_held_out * avg_pool2d(plume[symmetry != "scale"][0], 4)
    torch.testing.assert_close(splits.more_tests["domain"][0][0], expected)
    assert_no_leak(splits)
