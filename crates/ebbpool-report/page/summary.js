// The figures beside the verdict.

function showSummary() {
    // A line of the headline does not end between a number and its unit.
    const headline = byId("verdict").firstChild;
    headline.textContent = headline.textContent.replace(/(\d) (?=(.i)?B\b)/g, "$1\u00a0");
    const [compared, counts] = report.pool ? poolFigures(report.pool) : traceFigures(report);
    const longest = Math.max(...compared.map(({ bytes }) => bytes));
    for (const { label, bytes, shown = bytes, colour, live } of compared) {
        const excess = live > 0 && bytes > live && element("small", {}, `${formatShare(bytes - live, live)} more`);
        const line = element("p", {}, element("span", {}, label), element("b", {}, excess, formatBytes(shown)));
        byId("comparison").append(element("div", { className: "compared" }, line, bar(bytes, longest, colour)));
    }
    showFigures(byId("figures"), counts);
}

/** The bars, each with the live bytes that it is compared with, and the counts. @param {PageData} data */
function traceFigures({ figures, recorder, is_still, shown_limit }) {
    const live = figures.peak_live_bytes;
    const failure = figures.failures.at(-1);
    const held = figures.at_peak
        ? { label: `Held by ${recorder} then`, bytes: figures.at_peak.held_bytes, colour: "recorded", live }
        : { label: `Most held by ${recorder}`, bytes: figures.recorded_peak_held_bytes, colour: "recorded" };
    const limit = { label: "Limit for ebbpool", bytes: figures.smallest_limit_bytes, shown: shown_limit };
    // After a failure, a limit that leaves out the failed request would look like a rescue.
    const outcome = failure
        ? [
              { label: "Needed with the failed request", bytes: failure.needed_bytes, colour: "failure" },
              { label: "Known to have had", bytes: failure.available_bytes, colour: "muted" },
          ]
        : [{ ...limit, colour: "pool", live }];
    const compared = [{ label: is_still ? "Live" : "Peak live", bytes: live, colour: "live" }, held, ...outcome];
    const counts = [
        ["Allocations", formatCount(figures.allocations)],
        ["Frees", formatCount(figures.frees)],
        ["Failures", formatCount(figures.recorded_failures)],
        ["Live at the end", formatBytes(figures.end_live_bytes)],
    ];
    return [compared.filter(({ bytes }) => bytes !== null), counts];
}

/** @param {Object<string, number>} pool */
function poolFigures(pool) {
    const compared = [
        { label: "Live", bytes: pool.live_bytes, colour: "live" },
        { label: "Held", bytes: pool.held_bytes, colour: "pool", live: pool.live_bytes },
        { label: "Peak live", bytes: pool.peak_live_bytes, colour: "live" },
        { label: "Peak held", bytes: pool.peak_held_bytes, colour: "pool", live: pool.peak_live_bytes },
    ];
    const counts = [
        ["Allocations", formatCount(pool.allocations)],
        ["Frees", formatCount(pool.frees)],
        ["Failures", formatCount(pool.failures)],
    ];
    return [compared, counts];
}
