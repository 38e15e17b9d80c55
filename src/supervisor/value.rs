//! Rust values as resources.

use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::error::{Error, Result};
use crate::resource::Value;
use crate::sync::lock;

/// A Rust value that a [`Supervisor`](crate::Supervisor) opens and closes. Pass it to whatever needs it.
pub struct Resource<T> {
    pub(super) name: String,
    pub(super) value: Arc<Mutex<Option<T>>>,
}

impl<T> Clone for Resource<T> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), value: self.value.clone() }
    }
}

impl<T> std::fmt::Debug for Resource<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Resource").field(&self.name).finish()
    }
}

/// What a handler or a resource is given: `()`, one [`Resource`], or a tuple of up to six.
pub trait Needs: Send + Sync + 'static + sealed::Sealed {
    /// The values, in the same shape.
    type Values;

    #[doc(hidden)]
    fn names(&self) -> Vec<String>;

    /// None unless all are open.
    #[doc(hidden)]
    fn values(&self) -> Option<Self::Values>;
}

/// What closing a resource gives: `()`, or `Result<(), E>` for any error.
pub trait Closing: sealed::Sealed {
    #[doc(hidden)]
    fn into_result(self) -> Result<()>;
}

impl Closing for () {
    fn into_result(self) -> Result<()> {
        Ok(())
    }
}

impl<E> sealed::Sealed for Result<(), E> {}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> Closing for Result<(), E> {
    fn into_result(self) -> Result<()> {
        self.map_err(Error::foreign)
    }
}

mod sealed {
    pub trait Sealed {}
}

impl<T> sealed::Sealed for Resource<T> {}

impl<T: Clone + Send + 'static> Needs for Resource<T> {
    type Values = T;

    fn names(&self) -> Vec<String> {
        vec![self.name.clone()]
    }

    fn values(&self) -> Option<T> {
        lock(&self.value).clone()
    }
}

macro_rules! tuple_needs {
    ($(($($part:ident $index:tt),*))*) => {$(
        impl<$($part),*> sealed::Sealed for ($($part,)*) {}

        impl<$($part: Needs),*> Needs for ($($part,)*) {
            type Values = ($($part::Values,)*);

            fn names(&self) -> Vec<String> {
                [Vec::new() $(, self.$index.names())*].concat()
            }

            fn values(&self) -> Option<Self::Values> {
                Some(($(self.$index.values()?,)*))
            }
        }
    )*};
}

tuple_needs!(() (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5));

type Open<T> = Box<dyn FnOnce() -> BoxFuture<'static, Result<T>> + Send>;
type Close<T> = Box<dyn FnOnce(T) -> BoxFuture<'static, Result<()>> + Send>;

pub(super) struct Recipe<T> {
    pub value: Arc<Mutex<Option<T>>>,
    pub open: Mutex<Option<Open<T>>>,
    pub close: Mutex<Option<Close<T>>>,
}

impl<T: Send + 'static> Value for Recipe<T> {
    fn open(self: Arc<Self>) -> BoxFuture<'static, Result<()>> {
        async move {
            let open = lock(&self.open).take();
            if let Some(open) = open {
                let value = open().await?;
                *lock(&self.value) = Some(value);
            }
            Ok(())
        }
        .boxed()
    }

    fn close(self: Arc<Self>) -> BoxFuture<'static, Result<()>> {
        async move {
            let parts = lock(&self.close).take().zip(lock(&self.value).take());
            if let Some((close, value)) = parts {
                close(value).await?;
            }
            Ok(())
        }
        .boxed()
    }
}
