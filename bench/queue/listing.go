package main

import (
	"fmt"
	"log"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/internal/queue/jobs"
)

// timeListing lists a store in which every job was submitted by itself and has run, which is the most to read.
func (b *bench) timeListing() error {
	log.Printf("making %d records", b.records)
	s := &spooler{env: b.environ("records")}
	store := jobs.StoreAt(filepath.Join(b.work, "records", ".local", "state", "berth"))
	for i, id := range jobs.NewIDs(b.records) {
		if err := addRecord(store, id, i); err != nil {
			return err
		}
	}
	r := newReport(fmt.Sprintf("%d RECORDS", b.records))
	r.columns = []string{"berth"}
	for _, args := range [][]string{{"ls"}, {"ls", "--failed"}, {"ls", "--all"}, {"ls", "--all", "--json"}} {
		var times []float64
		for range 3 {
			took, err := timed(func() error { return s.do(slices.Concat([]string{b.berths[0].path}, args), "") })
			if err != nil {
				return err
			}
			times = append(times, took.Seconds())
		}
		r.add(strings.Join(args, " "), "%.2f s", median(times))
	}
	r.print()
	return nil
}

func addRecord(store jobs.Store, id string, i int) error {
	j := &jobs.Job{ID: id, Name: "train.py", Script: "train.py", Args: []string{"python", "train.py", "--seed", fmt.Sprint(i)}}
	first := jobs.Revision{
		State: jobs.Running, Status: jobs.NoStatus, Site: jobs.Here("/tmp/berth-ledger"), Attached: true, Attempts: 1,
		Request: `{"mem":8589934592,"indices":true,"candidates":[{"uuid":"GPU-00000000-0000-0000-0000-000000000000","name":"cuda:0"}]}`,
	}
	first.Last.Host = first.Site.Host
	first.Last.Outcome = jobs.Outcome{Devices: []string{"cuda:0"}, Started: time.Now(), Claim: 8 << 30}
	view, err := store.Submit(jobs.Submission{Dir: "/home/ann/project"}, []*jobs.Job{j}, first)
	if err != nil {
		return err
	}
	_, err = view.Change([]*jobs.Job{j}, func(_ *jobs.Job, next *jobs.Revision) bool {
		next.State = jobs.Done
		next.Status = 0
		if i%10 == 0 {
			next.State, next.Status, next.Cause = jobs.Failed, 1, jobs.CauseExit
		}
		next.Last.Ended = time.Now()
		next.Last.Peak = 6 << 30
		return true
	})
	return err
}
