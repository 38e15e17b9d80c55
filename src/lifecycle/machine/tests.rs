use super::*;

fn units() -> [Unit; 3] {
    [Unit::Consumer("a".into()), Unit::Consumer("b".into()), Unit::Program("app".into())]
}

fn any_event(rng: &mut fastrand::Rng) -> Event {
    let unit = rng.choice(units()).unwrap();
    let scope =
        rng.choice([Scope::Everything, Scope::One(unit.clone()), Scope::UsersOf("db".into())]).unwrap();
    let cause = rng.choice([Cause::Operator, Cause::Resource, Cause::Handler, Cause::Breaker]).unwrap();
    match rng.u8(..100) {
        0 => Event::Stop,
        1 => Event::Interrupt,
        2 => Event::Force,
        3..10 => Event::Started,
        10..18 => Event::Hold(Hold { lasting: rng.bool(), ..Hold::new(scope, cause, "test") }),
        18..55 => Event::Lift(scope, cause),
        55..65 => Event::Enrol(unit, rng.bool().then(|| "db".to_owned()).into_iter().collect()),
        65..67 => Event::Retire(unit),
        67..85 => Event::Enter(unit),
        85..93 => Event::Leave(unit),
        _ => Event::TearDown,
    }
}

fn check_step(before: &Machine, event: &Event, after: &Machine) {
    if before.is_stopping() {
        assert!(after.phase() >= before.phase(), "a stop is one-way");
    }
    if before.phase() != Phase::Starting {
        assert_ne!(after.phase(), Phase::Starting);
    }
    if after.is_forced() != before.is_forced() {
        let second_interrupt = matches!(event, Event::Interrupt) && before.interrupted;
        assert!(matches!(event, Event::Force) || second_interrupt, "only force ends the grace period");
        assert!(after.is_forced() && after.is_stopping());
    }
    if after.phase() == Phase::TearingDown {
        assert!(after.is_drained(&Scope::Everything), "nothing consumes during the teardown");
    }
    for unit in &units() {
        if after.is_active(unit) && !before.is_active(unit) {
            assert_eq!(before.phase(), Phase::Running);
            assert_eq!(before.holds_on(unit).count(), 0, "a held unit does not start");
        }
    }
    for hold in before.holds() {
        let lifted = match event {
            Event::Lift(scope, cause) => (scope, *cause) == (&hold.scope, hold.cause),
            Event::Retire(unit) => hold.scope == Scope::One(unit.clone()),
            _ => false,
        };
        let kept = after.holds().find(|kept| (&kept.scope, kept.cause) == (&hold.scope, hold.cause));
        assert_eq!(kept.is_none(), lifted, "one cause never lifts another's hold");
        assert!(kept.is_none_or(|kept| kept.lasting || !hold.lasting));
    }
}

#[test]
fn any_storm_of_events_keeps_the_state_lawful_and_can_end() {
    let mut entered = 0;
    for seed in 0..2000 {
        let (mut rng, mut machine) = (fastrand::Rng::with_seed(seed), Machine::default());
        for _ in 0..120 {
            let (before, event) = (machine.clone(), any_event(&mut rng));
            machine.apply(event.clone());
            check_step(&before, &event, &machine);
            entered += usize::from(machine.active.len() > before.active.len());
        }
        machine.apply(Event::Stop);
        units().into_iter().for_each(|unit| machine.apply(Event::Leave(unit)));
        machine.apply(Event::TearDown);
        assert_eq!(machine.phase(), Phase::TearingDown, "seed {seed}");
    }
    assert!(entered > 500, "the storms must reach consuming units, and did so {entered} times");
}

#[test]
fn the_first_interrupt_after_a_stop_does_not_force() {
    let mut machine = Machine::default();
    [Event::Started, Event::Stop, Event::Stop, Event::Interrupt].into_iter().for_each(|e| machine.apply(e));
    assert!(!machine.is_forced());
    machine.apply(Event::Interrupt);
    assert!(machine.is_forced());
}
