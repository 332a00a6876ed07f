// The figures beside the verdict.

function showSummary() {
    const { figures, recorder } = report;
    const live = figures.peak_live_bytes;
    const limit = figures.smallest_limit_bytes;
    const compared = [
        { label: "Peak live", bytes: live, colour: "live" },
        { label: `Most held by ${recorder}`, bytes: figures.recorded_peak_held_bytes, colour: "recorded" },
        limit === null
            ? { label: "Most held by ebbpool", bytes: figures.peak_held_bytes, colour: "pool" }
            : { label: "Smallest limit for ebbpool", bytes: limit, colour: "pool" },
    ].filter(({ bytes }) => bytes !== null);
    const longest = Math.max(...compared.map(({ bytes }) => bytes));

    for (const { label, bytes, colour } of compared) {
        const excess = live > 0 && bytes > live && element("small", {}, `${formatShare(bytes - live, live)} more`);
        const line = element("p", {}, element("span", {}, label), element("b", {}, excess, formatBytes(bytes)));
        byId("comparison").append(element("div", { className: "compared" }, line, bar(bytes, longest, colour)));
    }
    showFigures(byId("figures"), [
        ["Allocations", formatCount(figures.allocations)],
        ["Frees", formatCount(figures.frees)],
        ["Failures", formatCount(figures.recorded_failures)],
        ["Live at the end", formatBytes(figures.end_live_bytes)],
    ]);
    byId("key").hidden = false;
}
