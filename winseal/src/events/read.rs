//! Runs the verifier on a reader's places and this machine's threads. Every record that is shown comes through here.

use std::io;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use rayon::prelude::*;
use winseal_verify::bundle::export::Selection;
use winseal_verify::report::Report;
use winseal_verify::request::Request;
use winseal_verify::sink::Sink;
use winseal_verify::source::Failure;
use winseal_verify::workers::{OneThread, Workers};
use winseal_verify::{Chosen, Error};

use crate::files;
use crate::places::Places;

/// A request, and where its logs are.
#[derive(Default)]
pub struct Inquiry {
    pub request: Request,
    pub places: Arc<Places>,
}

struct Pool;

impl From<Request> for Inquiry {
    /// For logs in folders.
    fn from(request: Request) -> Self {
        Self { request, places: Arc::default() }
    }
}

impl Inquiry {
    pub fn verify(&self, sink: Option<&mut (dyn Sink + '_)>) -> Result<Report> {
        winseal_verify::verify(&self.request, &*self.places, &Pool, sink).map_err(explained)
    }

    pub fn read_again(&self, chosen: &Chosen, sink: &mut dyn Sink) -> Result<Report> {
        winseal_verify::read_again(&self.request, chosen, &*self.places, &Pool, sink).map_err(explained)
    }

    pub fn export(&self, selection: &mut Selection) -> Result<Report> {
        winseal_verify::export(&self.request, &*self.places, &Pool, selection).map_err(explained)
    }
}

pub fn explained(error: Error) -> anyhow::Error {
    match error {
        Error::Failed(failure) => unboxed(failure),
        error => error.into(),
    }
}

/// Callers tell a closed pipe and a missing file from other errors by their types.
pub fn unboxed(failure: Failure) -> anyhow::Error {
    let of_a_file = |other: Failure| {
        other.downcast::<files::Error>().map_or_else(anyhow::Error::from_boxed, |error| anyhow!(*error))
    };
    failure.downcast::<io::Error>().map_or_else(of_a_file, |error| anyhow!(*error))
}

impl Workers for Pool {
    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync), meanwhile: &mut dyn FnMut()) {
        if count <= 1 {
            return OneThread.run(count, task, meanwhile);
        }
        rayon::in_place_scope(|scope| {
            scope.spawn(|_| (0..count).into_par_iter().for_each(task));
            meanwhile();
        });
    }
}

pub fn io_kind(error: &anyhow::Error) -> Option<io::ErrorKind> {
    error.downcast_ref::<io::Error>().map(io::Error::kind).or_else(|| error.downcast_ref::<files::Error>()?.io_kind())
}
