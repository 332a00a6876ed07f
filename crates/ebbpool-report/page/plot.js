// Draws the timeline for a range of positions. Each column of pixels shows the extremes of all that it covers, so no
// peak is lost between pixels.

/** Each kind of mark has a lane under the plot. */
const MARK_KINDS = [
    { kind: "recorded_release", label: `${capitalised(report.recorder)} gave back`, colour: "recorded", shape: "tick" },
    { kind: "release", label: "ebbpool gave back", colour: "pool", shape: "tick" },
    { kind: "move", label: "ebbpool moved pages", colour: "muted", shape: "diamond" },
]
    .map((lane) => ({ ...lane, marks: report.marks.filter(({ kind }) => kind === lane.kind) }))
    .filter(({ marks }) => marks.length);

const LANE_HEIGHT = 11;

/** Where the positions `first` to `last` fall on a canvas. Each has a strip of equal width. */
class Plot {
    /** @param {number} first @param {number} last @param {number} width @param {number} height */
    constructor(first, last, width, height) {
        this.first = first;
        this.last = last;
        this.left = 68;
        this.right = Math.floor(width) - 6;
        this.top = 18;
        this.axis = height - 20;
        this.bottom = this.axis - MARK_KINDS.length * LANE_HEIGHT;
        this.perPixel = (last - first + 1) / (this.right - this.left);
    }

    /** The middle of a position's strip. @param {number} at */
    x(at) {
        return this.left + (at - this.first + 0.5) / this.perPixel;
    }

    /** @param {number} x */
    position(x) {
        return clamp(this.first + Math.floor((x - this.left) * this.perPixel), this.first, this.last);
    }

    /**
     * The extremes of the column that starts at `x`. Every position is in some column.
     * @param {number} x
     * @param {number} width
     */
    column(x, width) {
        const first = this.position(x);
        const isLast = x + 1.5 * width > this.right;
        return extremes(first, isLast ? this.last : Math.max(first, this.position(x + width) - 1));
    }

    /** @param {number} at */
    shows(at) {
        return this.first <= at && at <= this.last;
    }
}

/**
 * The bytes at the bottom and the top of the plot. The whole log is drawn from 0. A part fills the height with its live
 * memory, and with the lines of held memory only if they are near.
 * @type {(first: number, last: number) => number[]}
 */
function verticalRange(first, last) {
    const { least, most, pool, recorded } = extremes(first, last);
    if (first === report.earlier && last === report.ops) return [0, Math.max(most, pool, recorded, 4) * 1.04];
    const span = Math.max(most - least, most / 100, 4 * report.timeline.unit);
    const top = Math.max(most, ...[pool, recorded].filter((held) => held <= most + span));
    return [Math.max(0, least - span / 8), top + span / 8];
}

/** @type {(pen: CanvasRenderingContext2D, plot: Plot, density: number) => void} */
function drawPlot(pen, plot, density) {
    const [floor, ceiling] = verticalRange(plot.first, plot.last);
    /** @param {number} bytes */
    const y = (bytes) => plot.bottom - ((bytes - floor) / (ceiling - floor)) * (plot.bottom - plot.top);
    drawAxes(pen, plot, floor, ceiling, y);
    pen.save();
    pen.beginPath();
    pen.rect(plot.left, plot.top, plot.right - plot.left, plot.bottom - plot.top + 1);
    pen.clip();

    const pixel = 1 / density;
    const columns = Array.from({ length: Math.round((plot.right - plot.left) * density) }, (_, i) =>
        plot.column(plot.left + i * pixel, pixel),
    );
    /** @param {"least" | "most" | "pool" | "recorded"} series */
    const trace = (series) => {
        pen.beginPath();
        columns.forEach((column, i) => {
            pen.lineTo(plot.left + i * pixel, y(column[series]));
            pen.lineTo(plot.left + (i + 1) * pixel, y(column[series]));
        });
    };
    const area = (series, colour) => {
        trace(series);
        pen.lineTo(plot.right, plot.bottom);
        pen.lineTo(plot.left, plot.bottom);
        pen.fillStyle = colourOf(colour);
        pen.fill();
    };
    const line = (series, colour, dashes = []) => {
        trace(series);
        pen.strokeStyle = colourOf(colour);
        pen.setLineDash(dashes);
        pen.stroke();
    };
    area("most", "live-range");
    area("least", "live-area");
    pen.lineJoin = "round";
    line("most", "live");
    pen.lineWidth = 1.75;
    if (report.timeline.held.length) line("pool", "pool");
    if (report.timeline.recorded_held) line("recorded", "recorded", [6, 3]);
    pen.restore();
    drawLinesAbove(pen, plot, ceiling);

    drawMarks(pen, plot);
    if (plot.shows(report.peak_at)) {
        pen.beginPath();
        pen.arc(plot.x(report.peak_at), y(report.figures.peak_live_bytes), 3.5, 0, 2 * Math.PI);
        pen.fillStyle = colourOf("ink");
        pen.strokeStyle = colourOf("card");
        pen.lineWidth = 1.75;
        pen.stroke();
        pen.fill();
    }
}

/** Names the lines that leave the top. @type {(pen: CanvasRenderingContext2D, plot: Plot, ceiling: number) => void} */
function drawLinesAbove(pen, plot, ceiling) {
    const { pool, recorded } = extremes(plot.first, plot.last);
    const lines = [
        { bytes: recorded, holder: report.recorder, colour: "recorded" },
        { bytes: pool, holder: "ebbpool", colour: "pool" },
    ].filter(({ bytes }) => bytes > ceiling);
    const room = (plot.right - plot.left) / lines.length;
    let x = plot.left;
    pen.textAlign = "left";
    for (const { bytes, holder, colour } of lines) {
        const label = `↑ ${capitalised(holder)} ${room < 240 ? "" : "holds up to "}${formatBytes(bytes)}`;
        pen.fillStyle = colourOf(colour);
        pen.fillText(label, x, plot.top - 10, room - 8);
        x += Math.min(room, pen.measureText(label).width + 20);
    }
}

/**
 * @type {(pen: CanvasRenderingContext2D, plot: Plot, floor: number, ceiling: number, y: (bytes: number) => number)
 *     => void}
 */
function drawAxes(pen, plot, floor, ceiling, y) {
    const [rule, muted] = [colourOf("rule"), colourOf("muted")];
    const byteStep = 2 ** Math.ceil(Math.log2(Math.max(1, (ceiling - floor) / 6)));
    pen.textAlign = "right";
    for (let bytes = Math.ceil(floor / byteStep) * byteStep; bytes <= ceiling; bytes += byteStep) {
        pen.fillStyle = rule;
        pen.fillRect(plot.left, Math.round(y(bytes)), plot.right - plot.left, 1);
        pen.fillStyle = muted;
        pen.fillText(bytes ? formatTick(bytes, byteStep) : "0", plot.left - 8, y(bytes));
    }

    const least = Math.max(1, (pen.measureText(formatCount(plot.last)).width + 36) * plot.perPixel);
    const decade = 10 ** Math.floor(Math.log10(least));
    const step = decade * [1, 2, 5, 10].find((factor) => decade * factor >= least);
    pen.textAlign = "center";
    for (let at = Math.ceil(plot.first / step) * step; at <= plot.last; at += step) {
        const label = formatCount(at);
        pen.fillRect(Math.round(plot.x(at)), plot.axis + 1, 1, 4);
        pen.fillText(label, Math.min(plot.x(at), plot.right + 6 - pen.measureText(label).width / 2), plot.axis + 13);
    }
}

/** @type {(pen: CanvasRenderingContext2D, plot: Plot) => void} */
function drawMarks(pen, plot) {
    /** One for each pixel that has any. @param {{at: number}[]} marks */
    const places = (marks) => new Set(marks.filter(({ at }) => plot.shows(at)).map(({ at }) => Math.floor(plot.x(at))));
    MARK_KINDS.forEach(({ marks, colour, shape }, lane) => {
        const y = plot.bottom + lane * LANE_HEIGHT + 7;
        pen.fillStyle = colourOf(colour);
        for (const x of places(marks)) {
            if (shape === "tick") pen.fillRect(x - 1, y - 4, 2, 8);
            else polygon(pen, [x, y - 4], [x + 4, y], [x, y + 4], [x - 4, y]);
        }
    });
    pen.fillStyle = colourOf("failure");
    for (const x of places(report.failures)) {
        pen.globalAlpha = 0.55;
        pen.fillRect(x, plot.top - 4, 1, plot.bottom - plot.top + 4);
        pen.globalAlpha = 1;
        polygon(pen, [x - 5, plot.top - 13], [x + 6, plot.top - 13], [x + 0.5, plot.top - 3]);
    }
}
