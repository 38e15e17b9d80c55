//! Spawns tasks so that none can die unnoticed. One that panics stops its instance in order, with the reason.

use std::any::Any;
use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, resume_unwind};

use futures_util::FutureExt;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use crate::error::Error;
use crate::lifecycle::Lifecycle;

thread_local! {
    /// An instance has a thread of its own, on which all its tasks run.
    static INSTANCE: OnceCell<Lifecycle> = const { OnceCell::new() };
}

/// From now on, a panic in a task of this thread stops this instance.
pub(crate) fn watch_for(lifecycle: &Lifecycle) {
    INSTANCE.with(|instance| _ = instance.get_or_init(|| lifecycle.clone()));
}

pub(crate) fn text_of(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    text.unwrap_or("(no text)")
}

fn watched<T>(task: impl Future<Output = T>) -> impl Future<Output = T> {
    AssertUnwindSafe(task).catch_unwind().map(|ended| {
        ended.unwrap_or_else(|panic| {
            let error =
                Error::failed(format!("a task of mqrun panicked, which is a bug: {}", text_of(&*panic)));
            INSTANCE.with(|instance| instance.get().map(|lifecycle| lifecycle.fail(error)));
            resume_unwind(panic)
        })
    })
}

pub(crate) fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    tokio::spawn(watched(task))
}

/// Tasks whose end someone waits for.
#[derive(Clone, Default)]
pub(crate) struct Tasks(TaskTracker);

impl Tasks {
    pub fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.0.spawn(watched(task))
    }

    /// Ends when none is left.
    pub async fn wait(&self) {
        self.0.close();
        self.0.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::Machine;

    #[tokio::test]
    async fn a_panic_stops_the_instance_and_is_its_result() {
        let lifecycle = Lifecycle::new(Default::default(), Default::default());
        watch_for(&lifecycle);
        spawn(async {}).await.unwrap();
        assert!(!lifecycle.read(Machine::is_stopping));
        assert!(spawn(async { panic!("a slip") }).await.is_err());
        assert!(lifecycle.read(Machine::is_stopping));
        assert!(lifecycle.result().unwrap_err().to_string().contains("a slip"));
    }
}
