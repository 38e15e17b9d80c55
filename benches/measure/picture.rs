//! Draws docs/deploy.svg from the ledgers of two drills.

use std::collections::HashSet;
use std::fmt::Write;

use crate::peers::{Drill, run_drill};
use crate::support::*;

const LEFT: f64 = 10.0;
const WIDTH: f64 = 700.0;
const BARS: usize = 175;

pub fn draw() {
    let mut svg = String::from(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 720 290\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <title>Six deploys under load, without and with mqrun</title>\n<rect width=\"720\" height=\"290\" fill=\"#fff\"/>\n",
    );
    panel(&mut svg, 0.0, "The Java client", &run_drill("Java", "default"));
    panel(&mut svg, 130.0, "mqrun", &run_drill("mqrun", "Rust function"));
    let legend = "Grey: messages a second. Red: those that ran again. Dashed: an instance is stopped.";
    writeln!(svg, "<text x=\"{LEFT}\" y=\"280\" fill=\"#555\">{legend}</text>\n</svg>").unwrap();
    std::fs::write(format!("{ROOT}/docs/deploy.svg"), svg).unwrap();
}

fn panel(svg: &mut String, top: f64, name: &str, drill: &Drill) {
    let (ledger, floor) = (drill.site.ledger(), top + 120.0);
    let span = (ledger.ends.last().unwrap().1 - drill.warm_at + 1) as f64;
    let share = |at: u64| (at - drill.warm_at) as f64 / span;
    let (mut firsts, mut repeats, mut seen) = ([0.0; BARS], [0.0; BARS], HashSet::new());
    for (body, at) in &ledger.ends {
        let bars = if seen.insert(body) { &mut firsts } else { &mut repeats };
        if *at >= drill.warm_at {
            bars[((share(*at) * BARS as f64) as usize).min(BARS - 1)] += 1000.0 * BARS as f64 / span;
        }
    }
    let Tally { twice, cut_off, .. } = ledger.tally(drill.sent);
    let result =
        format!("{twice} ran twice and {cut_off} were cut off, of {} in {:.0} s", drill.sent, span / 1000.0);
    writeln!(
        svg,
        "<text x=\"{LEFT}\" y=\"{}\"><tspan font-weight=\"bold\">{name}:</tspan> {result}</text>",
        top + 20.0
    )
    .unwrap();

    // 400 a second is 40 high in both panels.
    let height = |per_second: f64| (per_second / 10.0).min(90.0);
    for (colour, bars) in [("#c4cad3", firsts), ("#d1242f", repeats)] {
        let bar = |(index, rate): (usize, &f64)| {
            format!(
                "M{:.0} {floor}v-{:.0}",
                LEFT + (index as f64 + 0.5) * WIDTH / BARS as f64,
                height(*rate).max(1.0)
            )
        };
        let path: String = bars.iter().enumerate().filter(|(_, rate)| **rate > 0.0).map(bar).collect();
        writeln!(svg, "<path d=\"{path}\" stroke=\"{colour}\" stroke-width=\"4\"/>").unwrap();
    }
    let stops: String =
        drill.stops.iter().map(|(at, _)| format!("M{:.0} {floor}v-90", LEFT + share(*at) * WIDTH)).collect();
    writeln!(svg, "<path d=\"{stops}\" stroke=\"#222\" stroke-dasharray=\"3\"/>").unwrap();
}
