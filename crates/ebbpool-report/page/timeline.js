// What the reader does with the timeline: zoom, pan, hover and choose a moment.
// It starts where the recording does, since the order of what was live before that is made up.

/** How near a pointer must be to a mark, and how far it must go to be a drag, in pixels. */
const REACH = 4;
const FEWEST_POSITIONS = 8;

/** It sends "change" when the range that it shows has changed. */
class Timeline extends EventTarget {
    /** @type {HTMLCanvasElement} */
    canvas = byId("timeline");
    first = report.earlier;
    last = report.ops;
    /** Where the pointer is, and where it was pressed. @type {?number} */
    pointer = null;
    /** @type {?number} */
    pressed = null;

    /** @param {Moment} moment */
    constructor(moment) {
        super();
        this.moment = moment;
        this.redraw = keepDrawn(this.canvas, (pen, _width, _height, density) => this.draw(pen, density));
        moment.addEventListener("change", () => {
            if (!this.plot.shows(moment.at)) this.pan(moment.at - (this.first + this.last) / 2);
            this.redraw();
        });
        this.listen();
        this.reset();
        showTimelineLegend();
    }

    get plot() {
        const { width, height } = this.canvas.getBoundingClientRect();
        return new Plot(this.first, this.last, width, height);
    }

    /** @param {number} first @param {number} span */
    show(first, span) {
        const whole = report.ops - report.earlier;
        const least = Math.min(whole, FEWEST_POSITIONS * report.timeline.step);
        const kept = clamp(Math.round(span), least, whole);
        this.first = clamp(Math.round(first), report.earlier, report.ops - kept);
        this.last = this.first + kept;
        byId("range").textContent = formatOperations(this.first, this.last);
        byId("scale").textContent = verticalRange(this.first, this.last).map(Math.round).map(formatBytes).join(" to ");
        // A button that is really disabled would drop the focus.
        byId("zoom-in").ariaDisabled = String(kept === least);
        byId("zoom-out").ariaDisabled = byId("zoom-reset").ariaDisabled = String(kept === whole);
        this.dispatchEvent(new Event("change"));
        hideTooltip();
        this.redraw();
    }

    reset() {
        this.show(0, report.ops);
    }

    /** @param {number} positions */
    pan(positions) {
        this.show(this.first + Math.sign(positions) * Math.ceil(Math.abs(positions)), this.last - this.first);
    }

    /** @param {number} factor Of the span. @param {number} about The position that stays in place. */
    zoom(factor, about = this.plot.shows(this.moment.at) ? this.moment.at : (this.first + this.last) / 2) {
        if (byId(factor < 1 ? "zoom-in" : "zoom-out").ariaDisabled === "true") return;
        const span = this.last - this.first;
        const wanted = factor < 1 ? Math.floor(span * factor) : Math.ceil(span * factor);
        this.show(about - ((about - this.first) * wanted) / span, wanted);
    }

    listen() {
        const { canvas } = this;
        byId("zoom-in").onclick = () => this.zoom(0.5);
        byId("zoom-out").onclick = () => this.zoom(2);
        byId("zoom-reset").onclick = () => this.reset();
        canvas.onpointerdown = (event) => {
            if (event.button !== 0) return;
            canvas.setPointerCapture(event.pointerId);
            this.pressed = pointOn(canvas, event)[0];
        };
        canvas.onpointermove = (event) => this.hover(event);
        canvas.onblur = hideTooltip;
        canvas.onpointerup = (event) => this.release(...pointOn(canvas, event));
        canvas.onpointerleave = canvas.onpointercancel = () => {
            this.pointer = this.pressed = null;
            hideTooltip();
            this.redraw();
        };
        canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
        canvas.onkeydown = (event) => this.key(event);
    }

    /** @param {KeyboardEvent} event */
    key(event) {
        const stride = (this.last - this.first) / 5;
        const action = {
            "+": () => this.zoom(0.5),
            "=": () => this.zoom(0.5),
            "-": () => this.zoom(2),
            0: () => this.reset(),
            ArrowLeft: () => this.pan(-stride),
            ArrowRight: () => this.pan(stride),
            ArrowUp: () => this.moment.choose(this.moment.at + Math.ceil(stride / 20)),
            ArrowDown: () => this.moment.choose(this.moment.at - Math.ceil(stride / 20)),
        }[event.key];
        if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
        event.preventDefault();
        action();
        const { plot, moment } = this;
        if (!plot.shows(moment.at)) return;
        const x = plot.x(moment.at);
        this.describe(extremes(moment.at, moment.at), x, bringIntoView(this.canvas, x, plot.axis));
    }

    /** A plain turn of the wheel is left to scroll the page. A pinch arrives with Ctrl. @param {WheelEvent} event */
    wheel(event) {
        const { plot } = this;
        const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
        const [across, down] = [event.deltaX * pixels, event.deltaY * pixels];
        if (event.ctrlKey || event.metaKey) {
            this.zoom(2 ** clamp(down / 100, -0.6, 0.6), plot.position(pointOn(this.canvas, event)[0]));
        } else if (event.shiftKey || Math.abs(across) > Math.abs(down)) {
            this.pan((across || down) * plot.perPixel);
        } else {
            return;
        }
        event.preventDefault();
    }

    /** Ends a drag or a click. @param {number} x @param {number} y */
    release(x, y) {
        const { plot, pressed } = this;
        if (pressed === null) return;
        this.pressed = null;
        if (Math.abs(x - pressed) > REACH) {
            const [first, last] = [plot.position(Math.min(x, pressed)), plot.position(Math.max(x, pressed))];
            this.show(first, last - first);
        } else {
            // A failure's flag, above the plot, is wider than its operation. Below, a pixel may hold several.
            const flagged = y < plot.top ? nearby(plot, x, report.failures) : [];
            const notable = [{ at: report.peak_at }, ...report.failures];
            const inPixel = notable.filter(({ at }) => Math.abs(plot.x(at) - x) <= 0.5);
            this.moment.choose((flagged.at(-1) ?? inPixel.at(-1))?.at ?? plot.position(x));
        }
    }

    /** @param {PointerEvent} event */
    hover(event) {
        const { plot } = this;
        const x = (this.pointer = clamp(pointOn(this.canvas, event)[0], plot.left, plot.right - 1));
        this.describe(plot.column(Math.floor(x), 1), x, event);
        this.redraw();
    }

    /** @param {ReturnType<extremes>} column @param {number} x @param {{clientX: number, clientY: number}} pointer */
    describe(column, x, pointer) {
        const { plot } = this;
        const [least, most] = [formatSample(column.least), formatSample(column.most)];
        const seconds = secondsAt(column.last);
        const recorded = report.timeline.recorded_held && column.recorded >= 0 ? formatSample(column.recorded) : null;
        /** @type {Fact[]} */
        const facts = [
            ["Live", least === most ? most : `${least} to ${most}`, swatch("live-area")],
            [`Held by ${report.recorder}`, recorded, swatch("recorded", "dashes")],
            ["Held by ebbpool", report.timeline.held.length ? formatSample(column.pool) : null, swatch("pool", "line")],
        ];
        for (const { marks, label, colour, shape } of MARK_KINDS) {
            const bytes = nearby(plot, x, marks).reduce((sum, mark) => sum + mark.bytes, 0);
            if (bytes) facts.push([label, formatBytes(bytes), swatch(colour, shape)]);
        }
        const failures = nearby(plot, x, report.failures);
        for (const failure of failures.slice(0, 3)) {
            facts.push(["Failed", formatFailure(failure), swatch("failure", "down")]);
        }
        if (failures.length > 3) facts.push(["More failures", formatCount(failures.length - 3)]);
        const time = seconds === null ? "" : ` · ${formatSeconds(seconds)}`;
        showTooltip(pointer, formatOperations(column.first, column.last) + time, facts);
    }

    /** @param {CanvasRenderingContext2D} pen @param {number} density */
    draw(pen, density) {
        const { plot, pointer, pressed, moment } = this;
        const height = plot.axis - plot.top;
        drawPlot(pen, plot, density);
        pen.fillStyle = colourOf("ink");
        if (plot.shows(moment.at)) {
            const x = Math.floor(plot.x(moment.at));
            for (let y = plot.top; y < plot.axis; y += 6) pen.fillRect(x, y, 1, 3);
        }
        if (pointer === null) return;
        const from = clamp(pressed ?? pointer, plot.left, plot.right);
        pen.globalAlpha = pressed === null ? 0.5 : 0.18;
        pen.fillRect(Math.floor(Math.min(from, pointer)), plot.top, Math.abs(pointer - from) + 1, height);
    }
}

/**
 * Those of `items` that are drawn within reach of `x`, or at its position.
 * @type {<T extends {at: number}>(plot: Plot, x: number, items: T[]) => T[]}
 */
const nearby = (plot, x, items) =>
    items.filter(({ at }) => plot.shows(at) && (Math.abs(plot.x(at) - x) <= REACH || at === plot.position(x)));

/** The series are rounded up to their unit, which shows in a small figure. @param {number} bytes */
function formatSample(bytes) {
    const { unit } = report.timeline;
    return (unit > 1 && bytes > 0 && bytes < 1000 * unit ? "≤ " : "") + formatBytes(bytes);
}

function showTimelineLegend() {
    const legend = byId("timeline-legend");
    /** @type {(label: string, colour: string, shape?: string) => void} */
    const add = (label, colour, shape) => legend.append(element("li", {}, swatch(colour, shape), label));
    add("Live", "live-area");
    add("Live for part of the time", "live-range");
    add("Peak", "ink", "dot");
    if (report.timeline.recorded_held) add(`Held by ${report.recorder}`, "recorded", "dashes");
    const without = report.failures.length ? ", without what failed" : "";
    if (report.timeline.held.length) add(`Held by ebbpool under its limit${without}`, "pool", "line");
    if (report.failures.length) add("Failure", "failure", "down");
    for (const { label, colour, shape } of MARK_KINDS) add(label, colour, shape);
    if (report.earlier) {
        byId("timeline-note").textContent =
            `The count of operations starts with the ${counted(report.earlier, "block")} live before the recording.`;
    }
}
