import math

import pandas as pd
import pytest

from equidyn import load_runs, plots


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_every_probe_has_a_figure_with_data_and_labelled_axes(two_runs):
    runs = load_runs(two_runs)
    shown = {section.name: section.draw(runs) for section in plots.sections(set(runs["metric"]))}
    assert shown.keys() >= {
        *("curvature", "curvature_gauss_newton", "curvature_filter", "curvature_filter_scaled", "density"),
        *("batch_spectra", "stability", "sharpness", "landscape", "noise", "equivariance", "split"),
        *("layers_norms", "layers_split", "irreps", "layers_irreps"),
    }
    for name, figure in shown.items():
        assert all(axes.has_data() and axes.get_xlabel() and axes.get_ylabel() for axes in figure.axes), name


def test_an_array_is_drawn_in_the_order_of_its_indices_and_marked_if_doubtful(made_up):
    values = {f"hessian_density/value_{i}": i + 1.0 for i in range(12)}
    edges = {"hessian_density/low": -1.0, "hessian_density/high": 10.0, "hessian_density/converged": 0}
    figure = plots.density(made_up(({}, {3: values | edges})))
    assert figure.axes[1].lines[0].get_xydata().tolist() == [[i - 1, i + 1] for i in range(12)]
    assert legend(figure) == ["cnn", "not converged"]


def test_a_slice_keeps_its_first_direction_on_the_x_axis_and_its_gaps(made_up):
    plane = {f"landscape/filter2d_{i}_{j}": 1.0 + i for i in range(3) for j in range(3)}
    line = {"landscape/filter_0": math.nan, "landscape/filter_1": 1.0, "landscape/filter_2": 2.0}
    radii = {"landscape/filter2d_radius": 2.0, "landscape/filter_radius": 0.5}
    flat, filled = plots.landscape(made_up(({}, {0: plane | line | radii}))).axes[:2]
    assert flat.lines[0].get_xydata().ravel() == pytest.approx([-0.5, math.nan, 0, 1, 0.5, 2], nan_ok=True)
    lowest = next(path for path in filled.collections[0].get_paths() if len(path.vertices)).get_extents()
    assert (lowest.x0, lowest.y0, lowest.y1) == (-2, -2, 2) and lowest.x1 < 0


def test_angles_are_drawn_with_their_floor(made_up):
    row = {"equivariance/rotation_error": 1.0}
    for angle in (5, 22.5):
        row |= {
            f"equivariance/rotation_error_at_{angle}{end}_relative": angle / n
            for end, n in (("", 1), ("_floor", 10))
        }
    lines = plots.angles(made_up(({}, {0: row}))).axes[0].lines
    assert [line.get_xydata().tolist() for line in lines] == [
        [[5, 5], [22.5, 22.5]],
        [[5, 0.5], [22.5, 2.25]],
    ]


def test_layers_are_drawn_from_a_table_of_the_users_own():
    rows = [("mine", 0, f"hessian/net.{i}/eig_1", float(i)) for i in (10, 2)]
    rows += [("mine", 0, "hessian/net.2/converged", 0.0), ("mine", 0, "hessian/eig_1", 99.0)]
    figure = plots.layers(pd.DataFrame(rows, columns=["run", "step", "metric", "value"]), "hessian/eig_1")
    assert legend(figure) == ["net.2", "net.10", "not converged"]
    assert sorted(line.get_ydata()[0] for line in figure.axes[0].lines) == [2, 2, 10]


def test_a_checkpoints_missing_update_does_not_hide_the_recorded_one():
    rows = [("mine", 4, "norms/a/update", value) for value in (0.5, math.nan)]
    figure = plots.layers(pd.DataFrame(rows, columns=["run", "step", "metric", "value"]), "norms/update")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[4, 0.5]]
