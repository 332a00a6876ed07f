// Puts the page together. A section with nothing to show stays hidden.

function main() {
    startTheme();
    showSummary();
    if (!report.ops && !report.failures.length) return;

    const moment = new Moment();
    const hasTimeline = report.ops > report.earlier && !report.is_still;
    byId("over-time").hidden = !hasTimeline;
    const timeline = hasTimeline ? new Timeline(moment) : null;

    byId("at-moment").hidden = false;
    showMomentControls(moment);
    const largest = new LargestBlocks(moment);
    const maps = report.maps.filter((map) => map.length && map.moments.length);
    if (maps.length) {
        byId("addresses").hidden = false;
        showMaps(maps, moment, (block) => largest.open(block));
    }
    moment.choose(report.failures.at(-1)?.at ?? report.peak_at);

    byId("breakdowns").hidden = false;
    showBreakdown(byId("peak"), report.is_still ? "Live" : "Live at the peak", report.peak, "Nothing was live.");
    if (report.is_still) byId("never-freed").remove();
    else showBreakdown(byId("never-freed"), "Never freed", report.never_freed, "Every block was freed.");
    showStreams(moment, timeline);
    showPinning(maps, moment);
}

main();
