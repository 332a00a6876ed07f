// The chosen moment, which the timeline marks and the maps and the table of blocks show, and its controls.

class Moment extends EventTarget {
    /** The positions that every map has, ascending, so that maps side by side can be compared. The end is one. */
    stops = (report.maps[0]?.moments ?? [report.ops]).filter((at) =>
        report.maps.every(({ moments }) => moments[nearest(moments, at)] === at),
    );
    at = 0;
    /** Retries fail at one position, so the position alone does not say which is meant. @type {Failure | undefined} */
    failure;

    /** The position that the maps show. */
    get mapped() {
        return this.stops[nearest(this.stops, this.at)];
    }

    /** @param {number} at */
    choose(at, failure = report.failures.findLast((failure) => failure.at === at)) {
        this.at = clamp(at, report.earlier, report.ops);
        this.failure = failure;
        this.dispatchEvent(new Event("change"));
    }

    /** For a part that is kept at only some positions, and shows the nearest. @param {number} shown */
    caption(shown) {
        const when = `After operation ${formatCount(shown)}`;
        if (shown === this.at) return `${when}.`;
        return element("mark", {}, `${when}, the nearest to ${formatCount(this.at)} that the page keeps.`);
    }

    /** For a control that is far from what it changes. @param {number} at */
    visit(at) {
        this.choose(at);
        byId("slider").focus({ preventScroll: true });
        byId("at-moment").scrollIntoView({ block: "start" });
    }
}

/** Past this many, failures are chosen from a list. */
const MOST_FAILURE_BUTTONS = 3;

/** @param {Moment} moment */
function showMomentControls(moment) {
    const { failures } = report;
    const slider = Object.assign(byId("slider"), { min: report.earlier, max: report.ops });
    slider.oninput = () => moment.choose(slider.valueAsNumber);
    slider.hidden = byId("jumps").hidden = report.is_still && !failures.length;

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
        const seconds = secondsAt(moment.at);
        const time = seconds === null ? "" : ` · ${formatSeconds(seconds)}`;
        const label = report.is_still ? "" : `After operation ${formatCount(moment.at)}${time}`;
        byId("moment").textContent = label;
        slider.value = moment.at;
        slider.setAttribute("aria-valuetext", label);
        showFailure(moment.failure);
    });
}

/** Of very many failures, the page has the first ones and the last. @param {number} index */
const numberOf = (index) =>
    formatCount(index === report.failures.length - 1 ? report.figures.recorded_failures : index + 1);

/** @param {Failure | undefined} failure */
function showFailure(failure) {
    const all = report.figures.recorded_failures;
    const which = all > 1 ? `Failure ${numberOf(report.failures.indexOf(failure))} of ${formatCount(all)}` : "Failure";
    const site = report.sites[failure?.site];
    const content = failure && [
        element("h3", {}, site.reason ? which : `${which}, in ${site.name}`),
        element("p", {}, failure.sentence),
        hasStack(failure.site) && stackOf(failure.site),
    ];
    replaceKeepingFocus(byId("failure"), ...(content ?? []));
    byId("failure").hidden = !failure;
}

/** @param {Moment} moment */
function failureList(moment) {
    const { failures } = report;
    const prompt = element("option", { disabled: true }, "Failure…");
    const options = failures.map((failure, i) => new Option(`${numberOf(i)}: ${formatFailure(failure)}`));
    const list = element("select", { ariaLabel: "Go to a failure" }, prompt, ...options);
    list.onchange = () => {
        const failure = failures[list.selectedIndex - 1];
        moment.choose(failure.at, failure);
    };
    moment.addEventListener("change", () => (list.selectedIndex = failures.indexOf(moment.failure) + 1));
    return list;
}
