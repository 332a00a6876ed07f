// The chosen moment, which the timeline marks and the maps show, and its controls.
// It is always a position that every map has, so maps side by side can be compared.

class Moment extends EventTarget {
    /** The positions that can be chosen, ascending. Every map has the end. */
    stops = (report.maps[0]?.moments ?? [report.ops]).filter((at) =>
        report.maps.every(({ moments }) => moments[nearest(moments, at)] === at),
    );
    asked = 0;
    index = 0;
    /** Retries fail at one position, so the position alone does not say which is meant. @type {Failure | undefined} */
    failure;

    get at() {
        return this.stops[this.index];
    }

    /** @param {number} at */
    choose(at, failure = report.failures.find((failure) => failure.at === at)) {
        this.asked = at;
        this.failure = failure;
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
    slider.hidden = byId("jumps").hidden = report.is_still || moment.stops.length < 2;

    /** @type {(label: string, at: number, failure?: Failure) => HTMLElement} */
    const jump = (label, at, failure) => {
        const made = button(label, () => moment.choose(at, failure));
        const isChosen = () => (failure ? moment.failure === failure : moment.at === at);
        moment.addEventListener("change", () => made.setAttribute("aria-pressed", String(isChosen())));
        return made;
    };
    const toFailures =
        failures.length > MOST_FAILURE_BUTTONS
            ? [failureList(moment)]
            : failures.map((one, i) => jump(failures.length > 1 ? `Failure ${i + 1}` : "Failure", one.at, one));
    byId("jumps").append(jump("Peak", report.peak_at), ...toFailures, jump("End", report.ops));

    moment.addEventListener("change", () => {
        const { at, asked, failure } = moment;
        const seconds = secondsAt(at);
        const time = seconds === null ? "" : ` · ${formatSeconds(seconds)}`;
        const snapped = asked === at ? "" : `, the nearest kept to ${formatCount(asked)}`;
        const label = report.is_still ? "" : `After operation ${formatCount(at)}${snapped}${time}`;
        byId("moment").textContent = label;
        slider.value = moment.index;
        slider.setAttribute("aria-valuetext", label);
        const site = report.sites[failure?.site];
        byId("failure").hidden = !failure;
        byId("failure").textContent = (failure?.sentence ?? "") + (site ? ` It came from ${site.name}.` : "");
    });
}

/** @param {Moment} moment */
function failureList(moment) {
    const { failures } = report;
    const prompt = element("option", { disabled: true }, "Failure…");
    const options = failures.map(({ size, cause }, i) => new Option(`${i + 1}: ${formatBytes(size)}, ${cause}`));
    const list = element("select", { ariaLabel: "Go to a failure" }, prompt, ...options);
    list.onchange = () => {
        const failure = failures[list.selectedIndex - 1];
        moment.choose(failure.at, failure);
    };
    moment.addEventListener("change", () => (list.selectedIndex = failures.indexOf(moment.failure) + 1));
    return list;
}
