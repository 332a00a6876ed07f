// Each stream's own peak, and its line over the part of the log that the timeline shows.

const SVG = "http://www.w3.org/2000/svg";

/** A line's numbers go up to this. */
const LINE_UNITS = 1000;

/** @type {(tag: string, attributes: object, ...children: Element[]) => Element} */
function shape(tag, attributes, ...children) {
    const made = document.createElementNS(SVG, tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    made.append(...children);
    return made;
}

/** Its horizontal unit is one position. @param {StreamLine} line */
function streamChart({ stream, live }) {
    const { step } = report.stream_lines;
    const steps = live.map((units, i) => `V${LINE_UNITS - units}H${Math.min((i + 1) * step, report.ops) + 1}`);
    const path = shape("path", { d: `M1 ${LINE_UNITS}${steps.join("")}V${LINE_UNITS}Z` });
    const label = `Live memory of stream ${report.streams[stream]} over time`;
    return shape("svg", { class: "line", preserveAspectRatio: "none", role: "img", "aria-label": label }, path);
}

/** @type {(moment: Moment, timeline: ?Timeline) => void} */
function showStreams(moment, timeline) {
    const { lines, step } = report.stream_lines;
    if (report.streams.length < 2) return;
    const rows = lines.map((line) => ({
        name: report.streams[line.stream],
        bar: timeline ? streamChart(line) : bar(line.peak_bytes, lines[0].peak_bytes, "live"),
        cells: timeline
            ? [
                  formatBytes(line.peak_bytes),
                  button(formatCount(line.peak_at), () => moment.visit(line.peak_at), "link"),
                  formatBytes(line.share_bytes),
              ]
            : [formatBytes(line.share_bytes), formatShare(line.share_bytes, report.figures.peak_live_bytes)],
    }));
    const headings = ["Stream", ...(timeline ? ["Own peak", "Reached at", "At the peak of all"] : ["Live", "Share"])];
    const all = report.streams.length;
    const lead = [
        "A block counts for the stream that allocated it.",
        timeline ? "The lines share one scale, and zoom with the timeline." : "",
        timeline && step > 1 ? `Each step of a line is the most in ${formatCount(step)} operations.` : "",
        lines.length < all ? `These are the ${lines.length} fullest of ${formatCount(all)}.` : "",
    ];
    byId("streams").append(element("p", { className: "lead" }, lead.join(" ")), new Table(headings, rows).element);
    byId("streams").hidden = false;
    if (!timeline) return;
    const follow = () => {
        const box = `${timeline.first} 0 ${timeline.last - timeline.first + 1} ${LINE_UNITS}`;
        for (const row of rows) row.bar.setAttribute("viewBox", box);
    };
    timeline.addEventListener("change", follow);
    follow();
}
