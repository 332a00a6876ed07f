// The chosen moment, which the timeline marks and the maps show, and its controls.
// It is always a position that some map has.

class Moment extends EventTarget {
    /** The positions that can be chosen, ascending. */
    stops = [...new Set([report.ops, ...report.maps.flatMap((map) => map.moments)])]
        .filter((at) => at >= report.earlier)
        .sort((a, b) => a - b);
    asked = 0;
    index = 0;

    get at() {
        return this.stops[this.index];
    }

    /** @param {number} at */
    choose(at) {
        this.asked = at;
        this.index = nearest(this.stops, at);
        this.dispatchEvent(new Event("change"));
    }
}

/** Past this many, failures are chosen from a list. */
const MOST_FAILURE_BUTTONS = 3;

/** @param {Moment} moment */
function showMomentControls(moment) {
    const { failures } = report;
    const slider = byId("slider");
    slider.max = moment.stops.length - 1;
    slider.oninput = () => moment.choose(moment.stops[slider.valueAsNumber]);
    slider.hidden = byId("jumps").hidden = moment.stops.length < 2;

    /** @type {(label: string, at: number) => HTMLElement} */
    const jump = (label, at) => {
        const made = button(label, () => moment.choose(at));
        moment.addEventListener("change", () => made.setAttribute("aria-pressed", String(moment.at === at)));
        return made;
    };
    const toFailures =
        failures.length > MOST_FAILURE_BUTTONS
            ? [failureList(moment)]
            : failures.map(({ at }, i) => jump(failures.length > 1 ? `Failure ${i + 1}` : "Failure", at));
    byId("jumps").append(jump("Peak", report.peak_at), ...toFailures, jump("End", report.ops));

    moment.addEventListener("change", () => {
        const { at, asked } = moment;
        const seconds = secondsAt(at);
        const time = seconds === null ? "" : ` · ${formatSeconds(seconds)}`;
        const snapped = asked === at ? "" : `, the nearest kept to ${formatCount(asked)}`;
        const label = report.earlier === report.ops ? "" : `After operation ${formatCount(at)}${snapped}${time}`;
        byId("moment").textContent = label;
        slider.value = moment.index;
        slider.setAttribute("aria-valuetext", label);
    });
}

/** @param {Moment} moment */
function failureList(moment) {
    const { failures } = report;
    const prompt = element("option", { disabled: true }, "Failure…");
    const options = failures.map(({ size, cause }, i) => new Option(`${i + 1}: ${formatBytes(size)}, ${cause}`));
    const list = element("select", { ariaLabel: "Go to a failure" }, prompt, ...options);
    list.onchange = () => moment.choose(failures[list.selectedIndex - 1].at);
    moment.addEventListener("change", () => {
        // Retries fail at one position, and the one that was picked stays picked.
        if (failures[list.selectedIndex - 1]?.at === moment.at) return;
        list.selectedIndex = failures.findIndex(({ at }) => at === moment.at) + 1;
    });
    return list;
}
