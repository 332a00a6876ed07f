// Call stacks: the user's own frames first, and the rest folded.

/** @type {(frames: number[]) => HTMLElement} */
const frameList = (frames) => element("ol", {}, ...frames.map((frame) => element("li", {}, report.frames[frame])));

/** Whether there is more to say of a site than its name. A label is its own one frame. @param {number} site */
function hasStack(site) {
    const { name, frames, reason } = report.sites[site];
    return Boolean(reason) || frames.some((frame) => report.frames[frame] !== name);
}

/** @param {number} site */
function stackOf(site) {
    const { own, frames, reason } = report.sites[site];
    if (reason) return element("p", { className: "reason" }, reason);
    // Of a deep stack these are not all, so the words do not say that they are.
    const summary = element("summary", {}, `${counted(frames.length, "frame")}, including libraries, innermost first`);
    const rest = frames.some((frame) => !own.includes(frame)) && element("details", {}, summary, frameList(frames));
    return element("div", { className: "stack" }, frameList(own), rest);
}

/** What a row that sums blocks opens to. @param {Group} group */
function stacksOf({ stacks, paths, bytes }) {
    const rest = paths.reduce((left, path) => left - path.bytes, bytes);
    const parts = paths.flatMap((path) => [
        paths.length > 1 && element("h4", {}, `${formatBytes(path.bytes)} in ${counted(path.blocks, "block")}`),
        stackOf(path.site),
    ]);
    const alike = paths.length < stacks ? " Those with the same lines of your own are shown as one." : "";
    const sentence = `This row sums ${counted(stacks, "stack")}.${alike}`;
    const sums = stacks > 1 && element("p", { className: "reason" }, sentence);
    return element("div", {}, sums, ...parts, rest > 0 && element("h4", {}, `${formatBytes(rest)} from other stacks`));
}
